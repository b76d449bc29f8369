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

      // Reserve an estimate and a slot, and settle the real cost afterwards.
      var tokens = Charge.keyed("tpm", "acct");
      var charges = List.of(tokens.withUnits(1500), Charge.keyed("inflight", "acct"));
      try (var held = client.reserve(charges, Duration.ofSeconds(30))) {
        System.out.println("settled: " + held.settle(tokens.withUnits(1240)));
      }

      try {
        client.await(alice, Duration.ofSeconds(1));
      } catch (WaitTimeoutException e) {
        System.out.println("no room within a second");
      }
    }
  }
}
