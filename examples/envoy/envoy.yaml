# Envoy on port 10000, asking the server on port 50051. limits.yaml says how to run both.
# The x-user header stands in for a name that your authentication has checked:
# a request without it has no descriptor, and Envoy does not ask about it.

static_resources:
  listeners:
    - name: front
      address:
        socket_address: {address: 127.0.0.1, port_value: 10000}
      filter_chains:
        - filters:
            - name: http
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: front
                http_filters:
                  - name: limits
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: shop
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service:
                          envoy_grpc: {cluster_name: ratelimit}
                      enable_x_ratelimit_headers: DRAFT_VERSION_03
                      enable_retry_after_header: true
                      # Without these two, a reply that is missing after 20 ms lets the request in.
                      timeout: 2s
                      failure_mode_deny: true
                  - name: router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                route_config:
                  virtual_hosts:
                    - name: shop
                      domains: ["*"]
                      routes:
                        - match: {prefix: /chat}
                          route: {cluster: shop}
                          typed_per_filter_config:
                            limits:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                              rate_limits:
                                - actions:
                                    - request_headers: {header_name: x-user, descriptor_key: spender}
                                  hits_addend: {number: 0}
                                - actions:
                                    - request_headers: {header_name: x-user, descriptor_key: spender}
                                  hits_addend: {format: "%RESP(x-tokens-used)%"}
                                  apply_on_stream_done: true
                        - match: {prefix: /search}
                          route:
                            cluster: shop
                            rate_limits:
                              - actions:
                                  - request_headers: {header_name: x-user, descriptor_key: searcher}
                        - match: {prefix: /}
                          route:
                            cluster: shop
                            rate_limits:
                              - actions:
                                  - request_headers: {header_name: x-user, descriptor_key: user}

    # Plays your application, inside Envoy. It is a listener of its own because Envoy does not
    # limit a route that it answers directly.
    - name: shop
      internal_listener: {}
      filter_chains:
        - filters:
            - name: http
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: shop
                http_filters:
                  - name: router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                route_config:
                  virtual_hosts:
                    - name: shop
                      domains: ["*"]
                      routes:
                        - match: {prefix: /chat}
                          direct_response: {status: 200, body: {inline_string: "a long answer\n"}}
                          response_headers_to_add:
                            - header: {key: x-tokens-used, value: "600"}
                        - match: {prefix: /}
                          direct_response: {status: 200, body: {inline_string: "welcome\n"}}

  clusters:
    - name: ratelimit
      load_assignment:
        cluster_name: ratelimit
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 50051}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}

    - name: shop
      load_assignment:
        cluster_name: shop
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    envoy_internal_address: {server_listener_name: shop}

bootstrap_extensions:
  - name: envoy.bootstrap.internal_listener
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.bootstrap.internal_listener.v3.InternalListener
