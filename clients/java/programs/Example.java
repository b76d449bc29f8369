import java.time.Duration;
import java.util.List;
import ratelimit.client.Charge;
import ratelimit.client.RateLimitClient;
import ratelimit.client.WaitTimeoutException;

/** Asks a server that serves examples/limits.yaml. */
final class Example {
  public static void main(String[] args) throws InterruptedException {
    String address = System.getenv().getOrDefault("RATELIMIT_SERVER", "127.0.0.1:50051");
    try (var client = RateLimitClient.builder(address).timeout(Duration.ofSeconds(5)).build()) {
      var alice = Charge.keyed("demo", "alice");
      var result = client.take(alice.withUnits(3));
      System.out.println(result.remaining() + " of " + result.limit() + " left");
      System.out.println("one more: " + client.allow(alice));

      var group = client.takeAll(List.of(Charge.keyed("api", "team").withUnits(10), alice));
      System.out.println("denied by " + group.deniedBy());

      try {
        client.await(alice, Duration.ofSeconds(1));
      } catch (WaitTimeoutException e) {
        System.out.println("no room within a second");
      }
    }
  }
}
