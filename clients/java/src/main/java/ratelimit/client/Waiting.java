package ratelimit.client;

import static java.util.concurrent.TimeUnit.NANOSECONDS;

import io.grpc.Context;
import java.time.Duration;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CountDownLatch;
import java.util.function.Supplier;

/** Asks, sleeps for the denial's retry time, and asks again. */
final class Waiting {
  private Waiting() {}

  /** The timeout never cuts a take short, because that take might have been charged. */
  static Result await(Supplier<Result> take, Duration timeout) throws InterruptedException {
    long start = System.nanoTime();
    while (true) {
      Result result = interruptibly(take);
      if (result.allowed()) {
        return result;
      }
      result.throwIfFailedClosed();
      Duration pause = result.retryAfter();
      if (pause.isZero()) {
        throw new ExceedsLimitException(
            "the cost is above the limit of " + result.limit() + ", so it can never fit");
      }
      if (pause.plusNanos(System.nanoTime() - start).compareTo(timeout) > 0
          || outlastsContext(pause)) {
        throw new WaitTimeoutException(
            "the limit has no room within the timeout (none for " + pause.toMillis() + " ms)");
      }
      sleep(pause);
    }
  }

  private static Result interruptibly(Supplier<Result> take) throws InterruptedException {
    try {
      return take.get();
    } catch (CancellationException cancelled) {
      if (Thread.interrupted()) {
        throw new InterruptedException("the wait was interrupted");
      }
      throw cancelled;
    }
  }

  private static boolean outlastsContext(Duration pause) {
    var deadline = Context.current().getDeadline();
    return deadline != null && deadline.timeRemaining(NANOSECONDS) < NANOSECONDS.convert(pause);
  }

  /** Wakes early if the caller's gRPC context ends, which the next take then reports. */
  private static void sleep(Duration pause) throws InterruptedException {
    var ended = new CountDownLatch(1);
    Context.CancellationListener listener = context -> ended.countDown();
    Context.current().addListener(listener, Runnable::run);
    try {
      ended.await(NANOSECONDS.convert(pause), NANOSECONDS);
    } finally {
      Context.current().removeListener(listener);
    }
  }
}
