package ratelimit.client;

/** The client or the server refused the request as it stands. Nothing was charged. */
public final class InvalidRequestException extends RateLimitException {
  private static final long serialVersionUID = 1L;

  InvalidRequestException(String message, Throwable cause) {
    super(message, cause);
  }
}
