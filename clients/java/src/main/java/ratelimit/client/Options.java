package ratelimit.client;

import java.time.Duration;
import java.util.Objects;

/** What one call may say besides its charges. Immutable. */
public final class Options {
  /** No tier, no request id, priority 0, a ttl of a minute, and the client's {@link FailPolicy}. */
  public static final Options DEFAULT = new Options("", "", null, 0, Duration.ofMinutes(1));

  private static final int MAX_REQUEST_ID_BYTES = 256;
  private static final Duration MAX_TTL = Duration.ofHours(24);

  final String tier;
  final String requestId;
  final int priority;
  final Duration ttl;
  private final FailPolicy fail;

  private Options(String tier, String requestId, FailPolicy fail, int priority, Duration ttl) {
    this.tier = tier;
    this.requestId = requestId;
    this.fail = fail;
    this.priority = priority;
    this.ttl = ttl;
  }

  /** Names one of the limiter's tiers, whose limit then judges the same counter. */
  public Options withTier(String tier) {
    Text.checked("a tier", tier, Text.MAX_BYTES);
    return new Options(tier, requestId, fail, priority, ttl);
  }

  /** Makes an admitted call safe to repeat for 10 minutes. A check ignores it. */
  public Options withRequestId(String requestId) {
    Text.checked("a request id", requestId, MAX_REQUEST_ID_BYTES);
    return new Options(tier, requestId, fail, priority, ttl);
  }

  /** Replaces the client's policy for this call. */
  public Options withFail(FailPolicy fail) {
    return new Options(tier, requestId, Objects.requireNonNull(fail, "fail"), priority, ttl);
  }

  /** Places a wait ahead of those with a lower priority. */
  public Options withPriority(int priority) {
    return new Options(tier, requestId, fail, priority, ttl);
  }

  /** How long a reservation stays open: above 0, and at most 24 hours. */
  public Options withTtl(Duration ttl) {
    if (ttl.isNegative() || ttl.isZero() || ttl.compareTo(MAX_TTL) > 0) {
      throw new InvalidRequestException(
          "a ttl must be above 0 and at most 24 hours, not " + ttl, null);
    }
    return new Options(tier, requestId, fail, priority, ttl);
  }

  FailPolicy failOr(FailPolicy fallback) {
    return fail == null ? fallback : fail;
  }
}
