package ratelimit.client;

/** A wait was asked for zero units or fewer. */
public final class InvalidUnitsException extends RateLimitException {
  private static final long serialVersionUID = 1L;

  InvalidUnitsException(String message) {
    super(message, null);
  }
}
