# Directories are listed too, so that deleting a file counts as a change.
SOURCES := $(shell find ../../proto src conformance examples tests -path src/gen -prune -o -print)
INSTALLED := node_modules/.installed
BUILT := dist/.built
LINTED := dist/.linted

.PHONY: build lint generate test driver example

build: $(BUILT)

# The build is the type check: it runs `tsc` in strict mode on every source.
lint: $(LINTED)

# The stubs are not committed, and every build makes them anew.
generate: build

test: build
	npm test --silent

driver: build
	@echo node dist/conformance/driver.js

example: build
	@echo node dist/examples/limits.js

$(INSTALLED): package.json package-lock.json
	npm ci --ignore-scripts --prefer-offline --no-audit --no-fund --loglevel=error
	@touch $@

$(BUILT): $(INSTALLED) $(SOURCES) buf.gen.yaml tsconfig.json
	npm run --silent build
	@touch $@

$(LINTED): $(BUILT) eslint.config.js .prettierrc.json .prettierignore
	npm run --silent lint
	@touch $@
