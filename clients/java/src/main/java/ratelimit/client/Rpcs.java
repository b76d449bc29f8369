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
      return connection.call(KeyedResultLimiterServiceGrpc.getCheckMethod(), request).getResult();
    }
    var request =
        ResultLimiterServiceCheckRequest.newBuilder()
            .setLimiter(charge.getLimiter())
            .setN(charge.getN())
            .setTier(options.tier)
            .build();
    return connection.call(ResultLimiterServiceGrpc.getCheckMethod(), request).getResult();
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
      return connection.call(KeyedResultLimiterServiceGrpc.getTakeMethod(), request).getResult();
    }
    var request =
        ResultLimiterServiceTakeRequest.newBuilder()
            .setLimiter(charge.getLimiter())
            .setN(charge.getN())
            .setTier(options.tier)
            .setRequestId(options.requestId)
            .build();
    return connection.call(ResultLimiterServiceGrpc.getTakeMethod(), request).getResult();
  }

  List<ratelimit.v1.Result> takeAll(List<Charge> charges, Options options) {
    var request =
        MultiServiceTakeRequest.newBuilder().setTier(options.tier).setRequestId(options.requestId);
    charges.forEach(charge -> request.addCharges(charge.message));
    return connection.call(MultiServiceGrpc.getTakeMethod(), request.build()).getResultsList();
  }
}
