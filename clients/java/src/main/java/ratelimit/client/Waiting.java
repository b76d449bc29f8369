package ratelimit.client;

import static java.util.concurrent.TimeUnit.NANOSECONDS;

import io.grpc.Context;
import java.time.Duration;
import java.util.Collections;
import java.util.List;
import java.util.Objects;
import java.util.UUID;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CountDownLatch;
import java.util.function.Consumer;
import java.util.function.Function;
import java.util.function.Supplier;
import ratelimit.v1.Ticket;

/** Asks with a ticket, which holds a place in the server's line, sleeps, and asks again. */
final class Waiting {
  // A waiter that sleeps for longer loses its place.
  private static final Duration LONGEST_SLEEP = Duration.ofMillis(900);

  private Waiting() {}

  /** The timeout never cuts a take short, because that take might have been charged. */
  static <G extends GroupResult> G await(
      Function<Ticket, G> ask, Consumer<Ticket> leaveLine, Duration timeout, int priority)
      throws InterruptedException {
    Objects.requireNonNull(timeout, "timeout");
    Duration patience = timeout.isNegative() ? Duration.ZERO : timeout;
    var ticket = Ticket.newBuilder().setId(UUID.randomUUID().toString()).setPriority(priority);
    long start = System.nanoTime();
    boolean inLine = false;
    try {
      while (true) {
        G group = interruptibly(() -> ask.apply(ticket.build()));
        inLine = !group.retryAfter().isZero() && !group.degraded();
        if (group.allowed()) {
          return group;
        }
        Duration left = patience.minusNanos(System.nanoTime() - start);
        throwIfHopeless(group, left);
        sleep(Collections.min(List.of(group.retryAfter(), LONGEST_SLEEP, left)));
        ticket.setWaited(Rpcs.messageOf(Duration.ofNanos(System.nanoTime() - start)));
      }
    } finally {
      if (inLine) {
        leaveLine.accept(ticket.build());
      }
    }
  }

  private static void throwIfHopeless(GroupResult group, Duration left) {
    Duration sure = Duration.ZERO;
    for (Result result : group.results()) {
      result.throwIfFailedClosed();
      Reason reason = result.reason().orElse(null);
      if (reason == Reason.NEVER) {
        throw new ExceedsLimitException(
            "the cost is above the limit of " + result.limit() + ", so it can never fit");
      }
      if (reason != Reason.QUEUE && reason != Reason.CONCURRENCY) {
        sure = Collections.max(List.of(sure, result.retryAfter()));
      }
    }
    if (sure.compareTo(left) >= 0 || outlastsContext(sure)) {
      String needed = sure.isZero() ? "" : " (none for " + sure.toMillis() + " ms)";
      throw new WaitTimeoutException("the limit has no room within the timeout" + needed);
    }
  }

  private static <G> G interruptibly(Supplier<G> take) throws InterruptedException {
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
