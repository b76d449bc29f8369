package ratelimit.client;

/** The server could not ask its store or, as {@link UnreachableException}, be asked itself. */
public class StoreException extends RateLimitException {
  private static final long serialVersionUID = 1L;

  StoreException(String message, Throwable cause) {
    super(message, cause);
  }
}
