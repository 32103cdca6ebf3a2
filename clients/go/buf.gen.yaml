# `make stubs` runs this, with the pinned plugins on PATH.
version: v2
inputs:
  - directory: ../../protos
    paths:
      - ../../protos/tailrace/v1
managed:
  enabled: true
  override:
    - file_option: go_package
      path: tailrace/v1
      value: example.com/tailrace/tailracev1
plugins:
  - local: protoc-gen-go
    out: .
    opt: module=example.com/tailrace
  - local: protoc-gen-go-grpc
    out: .
    opt: module=example.com/tailrace
