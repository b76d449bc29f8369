package ratelimit.client;

import java.util.Objects;

/** What one call may say besides its charges. Immutable. */
public final class Options {
  /** No tier, no request id, and the client's own {@link FailPolicy}. */
  public static final Options DEFAULT = new Options("", "", null);

  private static final int MAX_REQUEST_ID_BYTES = 256;

  final String tier;
  final String requestId;
  private final FailPolicy fail;

  private Options(String tier, String requestId, FailPolicy fail) {
    this.tier = tier;
    this.requestId = requestId;
    this.fail = fail;
  }

  /** Names one of the limiter's tiers, whose limit then judges the same counter. */
  public Options withTier(String tier) {
    return new Options(Text.checked("a tier", tier, Text.MAX_BYTES), requestId, fail);
  }

  /** Makes an admitted call safe to repeat for 10 minutes. A check ignores it. */
  public Options withRequestId(String requestId) {
    return new Options(tier, Text.checked("a request id", requestId, MAX_REQUEST_ID_BYTES), fail);
  }

  /** Replaces the client's policy for this call. */
  public Options withFail(FailPolicy fail) {
    return new Options(tier, requestId, Objects.requireNonNull(fail, "fail"));
  }

  FailPolicy failOr(FailPolicy fallback) {
    return fail == null ? fallback : fail;
  }
}
