package ratelimit.client;

import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** Keeps waiters to their limit's rate while nobody keeps the real count. */
final class Pacer {
  private final Map<List<String>, Line> lines = new HashMap<>();

  /** This client's waiters on one limiter and key. It holds nobody back before a real denial. */
  private static final class Line {
    int waiters;
    // When one may next go on a degraded admission. Times are in seconds.
    double next = now();
    double perUnit;
  }

  /** Counts a waiter in with 1, and out with -1. */
  synchronized void join(List<Charge> charges, int change) {
    for (Charge charge : charges) {
      Line line = lines.computeIfAbsent(charge.name(), name -> new Line());
      line.waiters += change;
      if (line.waiters == 0) {
        lines.remove(charge.name());
      }
    }
  }

  /** Takes note of an answer that is not degraded. */
  synchronized void hear(GroupResult group) {
    boolean allowed = group.allowed();
    for (int i = 0; i < group.charges.size(); i++) {
      Line line = lines.get(group.charges.get(i).name());
      Result result = group.results().get(i);
      line.next = now() + seconds(result.retryAfter());
      if (!allowed) {
        line.perUnit = seconds(result.refillTime()) / Math.max(1, result.limit());
      }
    }
    if (allowed) {
      claim(group.charges);
    }
  }

  /** Takes the next turn and gives zero, or else gives the time until that turn. */
  synchronized Duration claim(List<Charge> charges) {
    double now = now();
    double next = charges.stream().mapToDouble(one -> lines.get(one.name()).next).max().orElse(now);
    if (next > now) {
      return Duration.ofNanos((long) Math.ceil((next - now) * 1e9));
    }
    for (Charge charge : charges) {
      Line line = lines.get(charge.name());
      line.next = Math.max(line.next, now) + charge.message.getN() * line.perUnit;
    }
    return Duration.ZERO;
  }

  private static double now() {
    return System.nanoTime() / 1e9;
  }

  private static double seconds(Duration length) {
    return length.getSeconds() + length.getNano() / 1e9;
  }
}
