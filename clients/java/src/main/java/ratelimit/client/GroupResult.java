package ratelimit.client;

import java.time.Duration;
import java.util.Collections;
import java.util.List;
import java.util.stream.IntStream;

/** The decision on an all-or-nothing group. Immutable. */
public final class GroupResult {
  private final List<Charge> charges;
  private final List<Result> results;

  GroupResult(List<Charge> charges, List<Result> results) {
    this.charges = charges;
    this.results = results;
  }

  /** Whether every charge was admitted. Otherwise none was. */
  public boolean allowed() {
    return results.stream().allMatch(Result::allowed);
  }

  /** How long until all of them fit. Zero when allowed, and when one of them never can. */
  public Duration retryAfter() {
    var waits = results.stream().filter(one -> !one.allowed()).map(Result::retryAfter).toList();
    return waits.isEmpty() || waits.contains(Duration.ZERO)
        ? Duration.ZERO
        : Collections.max(waits);
  }

  /** Whether a failure policy answered for any charge. */
  public boolean degraded() {
    return results.stream().anyMatch(Result::degraded);
  }

  /** One for each charge, in order. On a denial each is that limit's own verdict, uncharged. */
  public List<Result> results() {
    return results;
  }

  /** The names of the limiters that refused, in order. */
  public List<String> deniedBy() {
    return IntStream.range(0, results.size())
        .filter(index -> !results.get(index).allowed())
        .mapToObj(index -> charges.get(index).message.getLimiter())
        .distinct()
        .toList();
  }

  @Override
  public String toString() {
    return "GroupResult[deniedBy=%s, results=%s]".formatted(deniedBy(), results);
  }
}
