package ratelimit.client;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.concurrent.TimeUnit.NANOSECONDS;
import static java.util.concurrent.TimeUnit.SECONDS;

import io.grpc.CallOptions;
import io.grpc.Channel;
import io.grpc.ClientCall;
import io.grpc.ClientInterceptor;
import io.grpc.ConnectivityState;
import io.grpc.Context;
import io.grpc.ManagedChannel;
import io.grpc.ManagedChannelBuilder;
import io.grpc.Metadata;
import io.grpc.MethodDescriptor;
import io.grpc.StatusRuntimeException;
import io.grpc.stub.ClientCalls;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;

/** Unary calls to one server, each with a deadline, and what their failures mean. */
final class Connection {
  // A stopping server answers CANCELLED to calls that it has not begun. Those were not charged,
  // which no other failure promises.
  private static final Map<String, ?> RETRY_POLICY =
      Map.of(
          "retryableStatusCodes", List.of("CANCELLED"),
          "maxAttempts", 2.0,
          "initialBackoff", "0.01s",
          "maxBackoff", "0.01s",
          "backoffMultiplier", 1.0);
  private static final Map<String, ?> SERVICE_CONFIG =
      Map.of(
          "methodConfig", List.of(Map.of("name", List.of(Map.of()), "retryPolicy", RETRY_POLICY)));
  private static final Executor AFTER_MAX_BACKOFF =
      CompletableFuture.delayedExecutor(800, MILLISECONDS, Runnable::run);
  private static final Metadata.Key<String> CAUSE_TRAILER =
      Metadata.Key.of("ratelimit-cause", Metadata.ASCII_STRING_MARSHALLER);

  final ManagedChannel channel;
  private final String address;

  Connection(String address, ManagedChannelBuilder<?> builder, Duration timeout) {
    this.address = address;
    channel =
        builder
            .intercept(defaultDeadline(NANOSECONDS.convert(timeout)))
            .disableServiceConfigLookUp()
            .defaultServiceConfig(SERVICE_CONFIG)
            // Notices a server that vanished without closing its sockets.
            .keepAliveTime(10, SECONDS)
            .keepAliveTimeout(5, SECONDS)
            .build();
    capBackoff();
  }

  /** Throws a StoreException for an outage, and something else for any other failure. */
  <Q, R> R call(MethodDescriptor<Q, R> method, Q request) {
    throwIfAbandoned();
    try {
      return ClientCalls.blockingUnaryCall(channel, method, CallOptions.DEFAULT, request);
    } catch (StatusRuntimeException failure) {
      throwIfAbandoned();
      throw errorFor(failure);
    }
  }

  /** The caller's own doing has the same statuses as an outage, and must not fail open. */
  private void throwIfAbandoned() {
    if (Thread.currentThread().isInterrupted()) {
      throw new CancellationException("the thread was interrupted");
    }
    var context = Context.current();
    if (context.isCancelled()
        || (context.getDeadline() != null && context.getDeadline().isExpired())) {
      throw new CancellationException("the caller's gRPC context has ended");
    }
    if (channel.isShutdown()) {
      throw new IllegalStateException("the client is closed");
    }
  }

  private RateLimitException errorFor(StatusRuntimeException failure) {
    String details = failure.getStatus().getDescription();
    Metadata trailers = failure.getTrailers();
    return switch (failure.getStatus().getCode()) {
      case NOT_FOUND -> new UnknownLimiterException(details, failure);
      case INVALID_ARGUMENT, FAILED_PRECONDITION -> new InvalidRequestException(details, failure);
      case UNAUTHENTICATED, PERMISSION_DENIED -> new AccessDeniedException(details, failure);
      case UNIMPLEMENTED ->
          new RateLimitException(
              address + " is not a rate-limit server, or too old for this call: " + details,
              failure);
      default ->
          trailers != null && trailers.containsKey(CAUSE_TRAILER)
              ? new StoreException(details, failure)
              : new UnreachableException(
                  "cannot reach the rate-limit server at " + address + ": " + reason(failure),
                  failure);
    };
  }

  /** The status says only "io exception" of a refused connection and of a bad certificate. */
  private static String reason(StatusRuntimeException failure) {
    String summary = failure.getMessage().lines().findFirst().orElse("");
    return failure.getCause() == null ? summary : summary + ": " + failure.getCause();
  }

  /**
   * Cuts each backoff short, for which grpc-java has no setting. It would back off for up to two
   * minutes, in which a client that fails open limits nothing.
   */
  private void capBackoff() {
    ConnectivityState state = channel.getState(false);
    if (state == ConnectivityState.TRANSIENT_FAILURE) {
      AFTER_MAX_BACKOFF.execute(
          () -> {
            channel.resetConnectBackoff();
            capBackoff();
          });
    } else if (state != ConnectivityState.SHUTDOWN) {
      channel.notifyWhenStateChanged(state, this::capBackoff);
    }
  }

  private static ClientInterceptor defaultDeadline(long nanos) {
    return new ClientInterceptor() {
      @Override
      public <Q, R> ClientCall<Q, R> interceptCall(
          MethodDescriptor<Q, R> method, CallOptions options, Channel next) {
        return next.newCall(
            method,
            options.getDeadline() != null
                ? options
                : options.withDeadlineAfter(nanos, NANOSECONDS));
      }
    };
  }
}
