# `make run` serves this file. docs/reference/configuration.md describes every key.

# Counts live in this process. To share them between servers, name a Redis: redis://localhost:6379/0
store: memory

# On Redis, answer the repeats of a denied call from memory, for up to half a second.
remembered_denials: 10_000

limiters:
  # A token bucket: 100 a minute in the long run, and up to 200 at once.
  api:
    limit: 100/minute
    burst: 200

  # Small enough to reach by hand: run `ratelimit take demo alice` four times.
  demo: 3/minute

  # At most 5 in any 15 minutes, and none while the store is down. A client that cannot reach
  # this server follows its own `fail` setting instead.
  login:
    algorithm: sliding_window
    limit: 5/15m
    fail: closed

  # A limit for one day, week, month or year is a calendar quota. This starts again at midnight UTC.
  exports: 1_000/day

  # Close to a sliding window, in constant space for each key.
  search:
    algorithm: sliding_window_counter
    limit: 600/hour

  # Drains at 10 a second, and holds 20.
  webhooks:
    algorithm: leaky_bucket
    limit: 10/s
    burst: 20

  # A call may name a tier, which judges the same counter by another limit. Months begin in Berlin.
  plan:
    limit: 1_000/month
    timezone: Europe/Berlin
    tiers:
      pro: 100_000/month

  # An LLM account of 500 requests and 200,000 tokens a minute, and 8 calls in flight, for `reserve`.
  # docs/guides/recipes.md says why these are lower, and examples/llm runs them.
  rpm: {limit: 480/minute, burst: 12, fail: closed}
  tpm: {limit: 185_000/minute, burst: 3_000, fail: closed}
  inflight: {algorithm: concurrency, limit: 8, fail: closed}
