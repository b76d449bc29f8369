package ratelimit.client;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.Arrays;
import java.util.HexFormat;
import java.util.regex.Pattern;

/** Makes keys from text that a client chose. */
public final class Keys {
  private static final String SEPARATOR = "\037";
  private static final String DIGEST = "\036";
  private static final Pattern CREDENTIAL =
      Pattern.compile(
          "(?:[a-z0-9]+[-_.])*(?:authorization|authentication|auth|bearer|session(?:[-_]?id)?"
              + "|(?:api|app|access|auth|client|license|private|secret|session|subscription)?key"
              + "|[a-z0-9]*(?:token|secret|password|passcode|cookie|credentials?|signature|jwt))"
              + "(?:[-_.]?(?:v[0-9]+|256|assertion|bin|header))*",
          Pattern.CASE_INSENSITIVE);
  private static final Pattern HIDDEN_PAIR =
      Pattern.compile("([\\w.-]+)\\x1f\\x1e(\\x1e[0-9a-f]{64})");

  private Keys() {}

  /**
   * A valid key from any parts, however empty, long or odd. Different parts give different keys,
   * and the same ones as in every other client. Counted in pairs from the end, a part that follows
   * the name of a credential, such as "x-api-key", becomes a digest.
   */
  public static String build(String... parts) {
    String[] texts = Arrays.stream(parts).map(Keys::fitted).toArray(String[]::new);
    if (isValid(String.join(SEPARATOR, texts))) {
      for (int i = texts.length - 1; i > 0; i -= 2) {
        if (isCredential(texts[i - 1]) && !texts[i].startsWith(DIGEST)) {
          texts[i] = DIGEST + digest(texts[i - 1] + SEPARATOR + texts[i]);
        }
      }
    }
    String key = String.join(SEPARATOR, texts);
    return isValid(key) ? key : (parts.length == 1 ? "" : DIGEST) + digest(key);
  }

  /** Whether the text can be a key as it is. */
  public static boolean isValid(String text) {
    return !text.isEmpty()
        && text.getBytes(UTF_8).length <= Text.MAX_BYTES
        && text.codePoints().noneMatch(Keys::isSurrogate);
  }

  private static boolean isCredential(String name) {
    return name.length() <= 64 && !name.equals("generic_key") && CREDENTIAL.matcher(name).matches();
  }

  private static String fitted(String part) {
    // A credential's key, as a part of another, has the digest that it would have in clear.
    var pair = HIDDEN_PAIR.matcher(part);
    if (pair.matches() && isCredential(pair.group(1))) {
      return pair.group(2);
    }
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
