#!/bin/sh
# Regenerates the Python code from the .proto files. With --check, fails if the committed code differs instead.
# Stubs refuse a runtime older than their generator, so the generator is old and has an environment of its own.
set -eu
cd "$(dirname "$0")"
tools=../.venv-protoc
[ -x "$tools/bin/protoc-gen-mypy" ] || {
    "${PYTHON:-python3}" -m venv "$tools"
    "$tools/bin/pip" install --quiet grpcio-tools==1.66.2 mypy-protobuf==3.6.0 protobuf==5.27.2
}
out=.
if [ "${1:-}" = --check ]; then
    out=$(mktemp -d)
    trap 'rm -r "$out"' EXIT
fi
"$tools/bin/python" -m grpc_tools.protoc -I. --plugin=protoc-gen-mypy="$tools/bin/protoc-gen-mypy" \
    --python_out="$out" --grpc_python_out="$out" --mypy_out="quiet:$out" tunefarm_api/v1/*.proto
rm "$out/tunefarm_api/v1/common_pb2_grpc.py"
diff -r -x '*.proto' -x __init__.py -x __pycache__ "$out/tunefarm_api/v1" tunefarm_api/v1 || {
    echo "The generated code is out of date; run protos/generate.sh" >&2
    exit 1
}
