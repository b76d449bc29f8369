version: v2
clean: true
inputs:
  - directory: ../../proto
plugins:
  - local: protoc-gen-ts_proto
    out: src/gen
    strategy: all
    opt:
      - outputServices=grpc-js
      - esModuleInterop=true
      - importSuffix=.js
      - outputJsonMethods=false
      # So that a message field which a request gains breaks no caller's build.
      - useOptionals=messages
      - useExactTypes=false
      - exportCommonSymbols=false
