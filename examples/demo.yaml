# `make demo` serves this file, and demo.py makes up its traffic.
limiters:
  api:
    limit: 120/minute
    burst: 20
    tiers:
      pro: 600/minute
  # A stricter limit on trial: it counts whom it would deny, and denies nobody.
  search: {limit: 60/minute, burst: 10, shadow: true}
  login: {algorithm: sliding_window, limit: 10/minute, fail: closed}
  webhooks: {algorithm: leaky_bucket, limit: 5/s, burst: 20}
