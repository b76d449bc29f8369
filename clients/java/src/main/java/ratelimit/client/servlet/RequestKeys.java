package ratelimit.client.servlet;

import jakarta.servlet.http.HttpServletRequest;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Locale;
import java.util.Optional;
import java.util.function.Function;
import java.util.function.Predicate;
import ratelimit.client.Keys;

/** Functions that say whose budget a request is charged to. */
public final class RequestKeys {
  private static final String NO_ADDRESS = "unix";

  private RequestKeys() {}

  /** The peer's address, or its /64 for IPv6. Peers that have none share the key "unix". */
  public static Function<HttpServletRequest, String> byAddress() {
    return request -> keyOf(Network.addressIn(request.getRemoteAddr()));
  }

  /**
   * The first hop of X-Forwarded-For, from the right, that is in none of the trusted CIDRs. "unix"
   * trusts a peer that has no address. From any other peer the header is ignored.
   */
  public static Function<HttpServletRequest, String> byForwarded(String... trusted) {
    if (trusted.length == 0) {
      throw new IllegalArgumentException("byForwarded needs the CIDR of a trusted proxy");
    }
    var networks =
        Arrays.stream(trusted).filter(cidr -> !cidr.equals(NO_ADDRESS)).map(Network::of).toList();
    boolean trustsUnix = networks.size() < trusted.length;
    Predicate<Optional<Network>> isTrusted =
        peer ->
            peer.map(address -> networks.stream().anyMatch(network -> network.contains(address)))
                .orElse(trustsUnix);
    return request -> {
      var client = Network.addressIn(request.getRemoteAddr());
      String[] hops = String.join(",", linesOf(request, "X-Forwarded-For")).split(",", -1);
      for (int index = hops.length - 1; index >= 0 && isTrusted.test(client); index--) {
        var address = Network.addressIn(hops[index]);
        // Nothing to the left of a garbled hop can be trusted, so charge the proxy that wrote it.
        if (address.isEmpty()) {
          break;
        }
        client = address;
      }
      return keyOf(client);
    };
  }

  /** A key from that header, which equals no address; or the address, if it is absent or empty. */
  public static Function<HttpServletRequest, String> byHeader(String name) {
    return byHeader(name, byAddress());
  }

  /** As {@link #byHeader(String)}, with another function for a request that lacks the header. */
  public static Function<HttpServletRequest, String> byHeader(
      String name, Function<HttpServletRequest, String> fallback) {
    if (!name.matches("[\\w!#$%&'*+.^`|~-]+")) {
      throw new IllegalArgumentException("byHeader needs the name of a header, not " + name);
    }
    String lower = name.toLowerCase(Locale.ROOT);
    return request -> {
      var lines = linesOf(request, name).stream().distinct().toList();
      // The app may accept any one of the lines, so nothing that the client can vary picks the key.
      if (lines.size() > 1) {
        return Keys.build(lower, "");
      }
      return lines.isEmpty() || lines.get(0).isEmpty()
          ? fallback.apply(request)
          : Keys.build(lower, lines.get(0));
    };
  }

  private static List<String> linesOf(HttpServletRequest request, String name) {
    return Collections.list(request.getHeaders(name));
  }

  private static String keyOf(Optional<Network> address) {
    return address.map(Network::key).orElse(NO_ADDRESS);
  }
}
