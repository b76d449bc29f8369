import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.FieldNamingPolicy;
import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.time.Duration;
import java.time.Instant;
import java.time.temporal.ChronoUnit;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import ratelimit.client.AccessDeniedException;
import ratelimit.client.Charge;
import ratelimit.client.ExceedsLimitException;
import ratelimit.client.FailPolicy;
import ratelimit.client.GroupResult;
import ratelimit.client.InvalidRequestException;
import ratelimit.client.InvalidUnitsException;
import ratelimit.client.Options;
import ratelimit.client.RateLimitClient;
import ratelimit.client.RateLimitException;
import ratelimit.client.Result;
import ratelimit.client.StoreException;
import ratelimit.client.UnknownLimiterException;
import ratelimit.client.UnreachableException;
import ratelimit.client.WaitTimeoutException;

/** The conformance driver; clients/conformance/README.md has its protocol. */
final class Driver {
  private static final Gson JSON =
      new GsonBuilder()
          .setFieldNamingPolicy(FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES)
          .serializeNulls()
          .create();
  private static final Map<Class<?>, String> ERRORS =
      Map.of(
          UnknownLimiterException.class, "unknown_limiter",
          InvalidRequestException.class, "invalid_request",
          AccessDeniedException.class, "access_denied",
          InvalidUnitsException.class, "invalid_n",
          ExceedsLimitException.class, "exceeds_limit",
          WaitTimeoutException.class, "wait_timeout",
          InterruptedException.class, "cancelled",
          StoreException.class, "store",
          UnreachableException.class, "store");

  private final Map<List<?>, RateLimitClient> clients = new HashMap<>();
  private int reported;

  private record Step(
      String address,
      String fail,
      long callTimeoutMs,
      String token,
      String call,
      String limiter,
      String key,
      Long n,
      List<Step> charges,
      String tier,
      String requestId,
      Long timeoutMs,
      Long cancelAfterMs) {

    Charge charge() {
      Charge one = key == null ? Charge.shared(limiter) : Charge.keyed(limiter, key);
      return n == null ? one : one.withUnits(n);
    }

    Options options() {
      Options options = tier == null ? Options.DEFAULT : Options.DEFAULT.withTier(tier);
      return requestId == null ? options : options.withRequestId(requestId);
    }
  }

  public static void main(String[] args) throws IOException {
    var driver = new Driver();
    var input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
    var output = new PrintStream(System.out, true, UTF_8);
    for (String line = input.readLine(); line != null; line = input.readLine()) {
      output.println(JSON.toJson(driver.answer(JSON.fromJson(line, Step.class))));
    }
    driver.clients.values().forEach(RateLimitClient::close);
  }

  private Map<String, ?> answer(Step step) {
    reported = 0;
    var client =
        clients.computeIfAbsent(
            Arrays.asList(step.address, step.fail, step.callTimeoutMs, step.token),
            place -> connect(step));
    try {
      return switch (step.call) {
        case "allow" -> Map.of("allowed", client.allow(step.charge(), step.options()));
        case "check" -> fields(client.check(step.charge(), step.options()));
        case "take" -> fields(client.take(step.charge(), step.options()));
        case "wait" -> fields(await(client, step));
        case "take_all" ->
            fields(
                client.takeAll(step.charges.stream().map(Step::charge).toList(), step.options()));
        default -> throw new IllegalArgumentException("no call is named " + step.call);
      };
    } catch (RateLimitException | InterruptedException error) {
      return Map.of("error", ERRORS.getOrDefault(error.getClass(), error.toString()));
    }
  }

  private RateLimitClient connect(Step step) {
    var builder =
        RateLimitClient.builder(step.address)
            .fail(step.fail.equals("closed") ? FailPolicy.CLOSED : FailPolicy.OPEN)
            .timeout(Duration.ofMillis(step.callTimeoutMs))
            .onError(error -> reported++);
    return (step.token == null ? builder : builder.token(step.token)).build();
  }

  private static Result await(RateLimitClient client, Step step) throws InterruptedException {
    Duration timeout =
        step.timeoutMs == null
            ? ChronoUnit.FOREVER.getDuration()
            : Duration.ofMillis(step.timeoutMs);
    CompletableFuture<?> interruption =
        step.cancelAfterMs == null
            ? CompletableFuture.completedFuture(null)
            : CompletableFuture.runAsync(
                Thread.currentThread()::interrupt,
                CompletableFuture.delayedExecutor(step.cancelAfterMs, TimeUnit.MILLISECONDS));
    try {
      return client.await(step.charge(), timeout, step.options());
    } finally {
      // A late interruption must not reach the next step.
      interruption.join();
      Thread.interrupted();
    }
  }

  private Map<String, Object> fields(Result result) {
    var fields = verdict(result.allowed(), result.degraded(), result.retryAfter());
    fields.put("limit", result.limit());
    fields.put("remaining", result.remaining());
    fields.put(
        "reset_at",
        result.resetAt().map(end -> seconds(Duration.between(Instant.EPOCH, end))).orElse(null));
    return fields;
  }

  private Map<String, Object> fields(GroupResult group) {
    var fields = verdict(group.allowed(), group.degraded(), group.retryAfter());
    fields.put("results", group.results().stream().map(Result::remaining).toList());
    fields.put("denied_by", group.deniedBy());
    return fields;
  }

  private Map<String, Object> verdict(boolean allowed, boolean degraded, Duration retryAfter) {
    return new HashMap<>(
        Map.of(
            "allowed", allowed,
            "degraded", degraded,
            "retry_after", seconds(retryAfter),
            "reported", reported));
  }

  private static double seconds(Duration duration) {
    return duration.getSeconds() + duration.getNano() / 1e9;
  }
}
