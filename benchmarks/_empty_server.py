"""The least that grpc.aio on uvloop can do for a call: it parses nothing, and answers with nothing."""

import sys

import grpc
import uvloop


async def _answer(request: bytes, context: object) -> bytes:
    return b""


async def _serve(path: str) -> None:
    _, service, method = path.split("/")
    handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.unary_unary_rpc_method_handler(_answer)
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler(service, {method: handler})])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"listening on 127.0.0.1:{port} (gRPC)", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1]))
