version: v2
plugins:
  - local: .build/tools/protoc-gen-go
    out: .
    opt: module=ratelimit-grpc/clients/go
  - local: .build/tools/protoc-gen-go-grpc
    out: .
    opt: module=ratelimit-grpc/clients/go
