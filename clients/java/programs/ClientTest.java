import io.grpc.MethodDescriptor;
import io.grpc.Server;
import io.grpc.ServerServiceDefinition;
import io.grpc.netty.shaded.io.grpc.netty.NettyServerBuilder;
import io.grpc.stub.ServerCalls;
import java.io.IOException;
import java.io.InputStream;
import java.net.InetSocketAddress;
import java.time.Duration;
import java.util.List;
import ratelimit.client.Charge;
import ratelimit.client.FailPolicy;
import ratelimit.client.RateLimitClient;
import ratelimit.client.RateLimitException;
import ratelimit.v1.KeyedResultLimiterServiceGrpc;
import ratelimit.v1.MultiServiceGrpc;
import ratelimit.v1.ResultLimiterServiceGrpc;

/** What the conformance cases cannot say: bad settings, and a server that misbehaves. */
final class ClientTest {
  private ClientTest() {}

  public static void main(String[] args) throws IOException {
    tokenThatIsNoHeaderIsRefused();
    replyWithoutResultsIsAnError();
  }

  private static void tokenThatIsNoHeaderIsRefused() {
    var builder = RateLimitClient.builder("localhost:1");
    for (String token : List.of("", "  ", "secret\n", "sécret", "s".repeat(4097))) {
      expect(IllegalArgumentException.class, "a token must be", () -> builder.token(token));
    }
    builder.token(" " + "s".repeat(4096) + " ");
  }

  private static void replyWithoutResultsIsAnError() throws IOException {
    Server server = serveEmptyReplies();
    var builder = RateLimitClient.builder("127.0.0.1:" + server.getPort());
    try (var client = builder.fail(FailPolicy.CLOSED).timeout(Duration.ofSeconds(30)).build()) {
      for (Charge charge : List.of(Charge.keyed("demo", "alice"), Charge.shared("demo"))) {
        expect(RateLimitException.class, "lacks one result", () -> client.check(charge));
        expect(RateLimitException.class, "lacks one result", () -> client.take(charge));
        expect(RateLimitException.class, "lacks one result", () -> client.takeAll(List.of(charge)));
      }
    } finally {
      server.shutdownNow();
    }
  }

  private static Server serveEmptyReplies() throws IOException {
    var builder = NettyServerBuilder.forAddress(new InetSocketAddress("127.0.0.1", 0));
    for (var service :
        List.of(
            KeyedResultLimiterServiceGrpc.getServiceDescriptor(),
            ResultLimiterServiceGrpc.getServiceDescriptor(),
            MultiServiceGrpc.getServiceDescriptor())) {
      var definition = ServerServiceDefinition.builder(service);
      service.getMethods().forEach(method -> addEmptyReply(definition, method));
      builder.addService(definition.build());
    }
    return builder.build().start();
  }

  private static <Q, R> void addEmptyReply(
      ServerServiceDefinition.Builder definition, MethodDescriptor<Q, R> method) {
    definition.addMethod(
        method,
        ServerCalls.asyncUnaryCall(
            (request, replies) -> {
              replies.onNext(method.parseResponse(InputStream.nullInputStream()));
              replies.onCompleted();
            }));
  }

  private static void expect(Class<?> kind, String text, Runnable call) {
    try {
      call.run();
    } catch (RuntimeException error) {
      if (error.getClass() == kind && error.getMessage().contains(text)) {
        return;
      }
      throw error;
    }
    throw new AssertionError("nothing was thrown, in place of: " + text);
  }
}
