package ratelimit.client;

/** The token is missing or wrong, or does not allow this call. */
public final class AccessDeniedException extends RateLimitException {
  private static final long serialVersionUID = 1L;

  AccessDeniedException(String message, Throwable cause) {
    super(message, cause);
  }
}
