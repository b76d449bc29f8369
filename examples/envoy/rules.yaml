domain: shop
descriptors:
  # Any path: 3 requests in each minute of the clock, as envoyproxy/ratelimit would count them.
  - key: user
    rate_limit: {name: pages, unit: minute, requests_per_unit: 3}

  # /search: a token bucket, which SDK callers share as search/USER.
  - key: searcher
    limiter: search

  # /chat: a budget that is charged after the work, when the cost is known.
  - key: spender
    limiter: tokens
    debt: true
