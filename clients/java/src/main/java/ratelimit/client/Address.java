package ratelimit.client;

import java.net.InetAddress;
import java.net.UnknownHostException;
import java.util.regex.Pattern;

/** Checks the server's address: a mistyped one would pass for an outage, and fail open for ever. */
final class Address {
  private static final Pattern UNIX = Pattern.compile("unix:(?:///|(?!//)).+");
  private static final Pattern TCP =
      Pattern.compile(
          "(?:dns:///)?(?<server>(?<host>[\\w.-]+|\\[[\\p{XDigit}:.]+]):(?<port>\\d{1,5}))");
  private static final Pattern LOCALHOST = Pattern.compile("(?i)(.*\\.)?localhost\\.?");
  private static final Pattern IP_LITERAL = Pattern.compile("\\d+(\\.\\d+){3}|\\[.*");
  private static final int MAX_PORT = 65_535;

  private Address() {}

  /** The gRPC target, always with a scheme, so that no host is taken for one. */
  static String target(String address) {
    if (UNIX.matcher(address).matches()) {
      return address;
    }
    var tcp = TCP.matcher(address);
    int port = tcp.matches() ? Integer.parseInt(tcp.group("port")) : 0;
    if (port < 1 || port > MAX_PORT) {
      throw new IllegalArgumentException(
          "'%s' is not an address; write HOST:PORT with a port from 1 to %s, or unix:PATH"
              .formatted(address, MAX_PORT));
    }
    return "dns:///" + tcp.group("server").replace("[", "%5B").replace("]", "%5D");
  }

  /** Whether the address stands for this host. No name is looked up. */
  static boolean isLoopback(String address) {
    var tcp = TCP.matcher(address);
    String host = tcp.matches() ? tcp.group("host") : "";
    if (!IP_LITERAL.matcher(host).matches()) {
      return LOCALHOST.matcher(host).matches();
    }
    try {
      var ip = InetAddress.getByName(host);
      return ip.isLoopbackAddress() || ip.isAnyLocalAddress();
    } catch (UnknownHostException malformed) {
      return false;
    }
  }
}
