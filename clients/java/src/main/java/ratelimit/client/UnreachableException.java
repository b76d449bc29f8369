package ratelimit.client;

/** The server could not be reached, or did not answer in time. */
public final class UnreachableException extends StoreException {
  private static final long serialVersionUID = 1L;

  UnreachableException(String message, Throwable cause) {
    super(message, cause);
  }
}
