package ratelimit.client;

/** The server has no limiter of that name. */
public final class UnknownLimiterException extends RateLimitException {
  private static final long serialVersionUID = 1L;

  UnknownLimiterException(String message, Throwable cause) {
    super(message, cause);
  }
}
