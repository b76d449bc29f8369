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
      - useOptionals=all
      - useExactTypes=false
      - exportCommonSymbols=false
