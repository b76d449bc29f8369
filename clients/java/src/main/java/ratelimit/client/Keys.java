package ratelimit.client;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.stream.Collectors.joining;

import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.Arrays;
import java.util.HexFormat;

/** Makes keys from text that a client chose. */
public final class Keys {
  private static final String SEPARATOR = "\037";
  private static final String DIGEST = "\036";

  private Keys() {}

  /**
   * A valid key from any parts, however empty, long or odd. Different parts give different keys,
   * and the same ones as in every other client.
   */
  public static String build(String... parts) {
    String key = Arrays.stream(parts).map(Keys::fitted).collect(joining(SEPARATOR));
    return isValid(key) ? key : (parts.length == 1 ? "" : DIGEST) + digest(key);
  }

  /** Whether the text can be a key as it is. */
  public static boolean isValid(String text) {
    return !text.isEmpty()
        && text.getBytes(UTF_8).length <= Text.MAX_BYTES
        && text.codePoints().noneMatch(Keys::isSurrogate);
  }

  private static String fitted(String part) {
    boolean isPlain =
        !part.isEmpty()
            && part.codePointCount(0, part.length()) <= Text.MAX_BYTES
            && !part.contains(SEPARATOR)
            && !part.contains(DIGEST)
            && part.codePoints().noneMatch(Keys::isSurrogate);
    return isPlain ? part : digest(part);
  }

  private static String digest(String text) {
    try {
      var sha = MessageDigest.getInstance("SHA-256");
      text.codePoints().forEach(point -> sha.update(bytesOf(point)));
      return DIGEST + HexFormat.of().formatHex(sha.digest());
    } catch (NoSuchAlgorithmException impossible) {
      throw new AssertionError(impossible);
    }
  }

  /** A lone surrogate is spelt in three bytes like its neighbours, where Java would write '?'. */
  private static byte[] bytesOf(int point) {
    if (isSurrogate(point)) {
      return new byte[] {
        (byte) 0xed, (byte) (0x80 | point >> 6 & 0x3f), (byte) (0x80 | point & 0x3f)
      };
    }
    return Character.toString(point).getBytes(UTF_8);
  }

  static boolean isSurrogate(int point) {
    return Character.getType(point) == Character.SURROGATE;
  }
}
