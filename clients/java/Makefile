# Directories are listed too, so that removing a file rebuilds.
PROTOS := $(shell find ../../proto)
SOURCES := $(shell find src)
PROGRAMS := $(wildcard programs/*.java)

# Every run here is too short to repay the optimizing compiler.
QUICK := -XX:TieredStopAtLevel=1 -XX:+UseSerialGC
# Maven ends with escape codes and no newline, which must stay out of the printed commands.
MVN := MAVEN_OPTS="$(QUICK) $$MAVEN_OPTS" mvn --batch-mode --quiet >&2
JAVAC := javac $(addprefix -J,$(QUICK)) -encoding UTF-8 --release 17
CLASSES = target/classes:$$(cat target/classpath)

.PHONY: build lint test generate driver example
.DELETE_ON_ERROR:

build: target/programs.stamp
lint: target/lint.stamp

test: build
	java $(QUICK) -cp "target/programs:$(CLASSES)" ClientTest

generate:
	$(MVN) generate-sources

driver: build
	@echo 'java $(QUICK) -cp "target/programs:$(CLASSES)" Driver'

example: build
	@echo 'java $(QUICK) -cp "target/programs:$(CLASSES)" Example'

target/library.stamp: pom.xml $(PROTOS) $(SOURCES)
	rm -rf target/classes target/generated-sources target/protobuf-maven-plugin
	$(MVN) compile dependency:build-classpath -Dmdep.outputFile=target/classpath
	touch $@

# Maven does not know of the programs, which keeps them out of the jar.
target/programs.stamp: target/library.stamp $(PROGRAMS)
	$(JAVAC) -cp "$(CLASSES)" -d target/programs $(PROGRAMS)
	touch $@

# Not in pom.xml, where a newer JDK's warnings, or the stubs', would break a user's install.
target/lint.stamp: target/library.stamp $(PROGRAMS)
	$(JAVAC) -Xlint:all -Werror -cp "$(CLASSES)" -d target/lint $(filter %.java,$(SOURCES)) $(PROGRAMS)
	$(MVN) checkstyle:check
	touch $@
