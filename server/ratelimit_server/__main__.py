from ratelimit_server._cli import main

main()
