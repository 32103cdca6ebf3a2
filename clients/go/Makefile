# Every target installs the tools that it needs. Only Go is assumed.
TOOLS := $(abspath ../../.tools)
# The generators are pinned, so that the stale-stub check means the same everywhere. Their folder
# names the versions, so a new pin takes effect without a clean.
GEN_GO := v1.36.12
GEN_GRPC := v1.6.2
PLUGINS := $(TOOLS)/protoc-gen-go-$(GEN_GO)-grpc-$(GEN_GRPC)
GENERATORS := $(TOOLS)/buf $(PLUGINS)/protoc-gen-go $(PLUGINS)/protoc-gen-go-grpc
GENERATE := PATH="$(PLUGINS):$$PATH" "$(TOOLS)/buf" generate

.PHONY: test lint stubs

test:
	go test ./...

lint: $(GENERATORS)
	go vet -tags worker ./...
	@files=$$(gofmt -l .) && test -z "$$files" || { echo "run gofmt -w on: $$files"; exit 1; }
	@fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && $(GENERATE) --output "$$fresh" && \
		{ diff -rq "$$fresh/tailracev1" tailracev1 || { echo "the Go stubs are stale: run make stubs"; exit 1; }; }

stubs: $(GENERATORS)
	rm -rf tailracev1
	$(GENERATE)

# The root Makefile holds buf's version.
$(TOOLS)/buf:
	$(MAKE) -C ../.. $@

$(PLUGINS)/protoc-gen-go:
	GOBIN="$(PLUGINS)" go install google.golang.org/protobuf/cmd/protoc-gen-go@$(GEN_GO)

$(PLUGINS)/protoc-gen-go-grpc:
	GOBIN="$(PLUGINS)" go install google.golang.org/grpc/cmd/protoc-gen-go-grpc@$(GEN_GRPC)
