package ratelimit.client;

import java.util.List;
import ratelimit.v1.KeyedResultLimiterServiceCheckRequest;
import ratelimit.v1.KeyedResultLimiterServiceGrpc;
import ratelimit.v1.KeyedResultLimiterServiceTakeRequest;
import ratelimit.v1.MultiServiceGrpc;
import ratelimit.v1.MultiServiceTakeRequest;
import ratelimit.v1.ResultLimiterServiceCheckRequest;
import ratelimit.v1.ResultLimiterServiceGrpc;
import ratelimit.v1.ResultLimiterServiceTakeRequest;

/** Puts each verb to the service that answers it. */
record Rpcs(Connection connection) {
  ratelimit.v1.Result check(ratelimit.v1.Charge charge, Options options) {
    if (charge.hasKey()) {
      var request =
          KeyedResultLimiterServiceCheckRequest.newBuilder()
              .setLimiter(charge.getLimiter())
              .setKey(charge.getKey())
              .setN(charge.getN())
              .setTier(options.tier)
              .build();
      var reply = connection.call(KeyedResultLimiterServiceGrpc.getCheckMethod(), request);
      return whole(reply.hasResult(), reply.getResult());
    }
    var request =
        ResultLimiterServiceCheckRequest.newBuilder()
            .setLimiter(charge.getLimiter())
            .setN(charge.getN())
            .setTier(options.tier)
            .build();
    var reply = connection.call(ResultLimiterServiceGrpc.getCheckMethod(), request);
    return whole(reply.hasResult(), reply.getResult());
  }

  ratelimit.v1.Result take(ratelimit.v1.Charge charge, Options options) {
    if (charge.hasKey()) {
      var request =
          KeyedResultLimiterServiceTakeRequest.newBuilder()
              .setLimiter(charge.getLimiter())
              .setKey(charge.getKey())
              .setN(charge.getN())
              .setTier(options.tier)
              .setRequestId(options.requestId)
              .build();
      var reply = connection.call(KeyedResultLimiterServiceGrpc.getTakeMethod(), request);
      return whole(reply.hasResult(), reply.getResult());
    }
    var request =
        ResultLimiterServiceTakeRequest.newBuilder()
            .setLimiter(charge.getLimiter())
            .setN(charge.getN())
            .setTier(options.tier)
            .setRequestId(options.requestId)
            .build();
    var reply = connection.call(ResultLimiterServiceGrpc.getTakeMethod(), request);
    return whole(reply.hasResult(), reply.getResult());
  }

  List<ratelimit.v1.Result> takeAll(List<Charge> charges, Options options) {
    var request =
        MultiServiceTakeRequest.newBuilder().setTier(options.tier).setRequestId(options.requestId);
    charges.forEach(charge -> request.addCharges(charge.message));
    var reply = connection.call(MultiServiceGrpc.getTakeMethod(), request.build());
    return whole(reply.getResultsCount() == charges.size(), reply.getResultsList());
  }

  /** Protobuf reads a missing result as a denial, and a group with none would be allowed. */
  private static <T> T whole(boolean isWhole, T results) {
    if (!isWhole) {
      throw new RateLimitException("the server's reply lacks one result for each charge", null);
    }
    return results;
  }
}
