package ratelimit.client;

/** A failure that is no outage, so that no policy admits on it. */
final class OverloadedException extends StoreException {
  private static final long serialVersionUID = 1L;

  OverloadedException(String message, Throwable cause) {
    super(message, cause);
  }
}
