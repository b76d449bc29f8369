"""The least that uvicorn, with the server's parser and loop, can do for a request."""

import socket

import uvicorn
from starlette.types import Receive, Scope, Send


async def _answer(scope: Scope, receive: Receive, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"0")]})
    await send({"type": "http.response.body"})


if __name__ == "__main__":
    config = uvicorn.Config(
        _answer,
        http="h11",
        loop="uvloop",
        ws="none",
        lifespan="off",
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(f"listening on 127.0.0.1:{listener.getsockname()[1]} (HTTP)", flush=True)
        uvicorn.Server(config).run([listener])
