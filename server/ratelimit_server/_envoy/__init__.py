"""All that makes the server a drop-in for envoyproxy/ratelimit: its rules, service, endpoints and statsd."""
