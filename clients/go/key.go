package ratelimit

import (
	"crypto/sha256"
	"fmt"
	"regexp"
	"strings"
	"unicode/utf8"
)

const separator, digestMark = "\x1f", "\x1e"

var (
	credentialName = regexp.MustCompile(`^(?:[a-z0-9]+[-_.])*(?:authorization|authentication|auth|bearer|session(?:[-_]?id)?` +
		`|(?:api|app|access|auth|client|license|private|secret|session|subscription)?key` +
		`|[a-z0-9]*(?:token|secret|password|passcode|cookie|credentials?|signature|jwt))` +
		`(?:[-_.]?(?:v[0-9]+|256|assertion|bin|header))*$`)
	hiddenPair = regexp.MustCompile(`^([\w.-]+)\x1f\x1e(\x1e[0-9a-f]{64})$`)
)

// BuildKey makes a valid key from any parts, however empty, long or odd.
// Different parts give different keys, and the same ones as in every other client.
// Counted in pairs from the end, a part that follows the name of a credential,
// such as "x-api-key", becomes a digest.
func BuildKey(parts ...string) string {
	fitted := make([]string, len(parts))
	for i, part := range parts {
		fitted[i] = fit(part)
	}
	key := strings.Join(fitted, separator)
	if len(key) <= maxTextBytes {
		for i := len(parts) - 1; i > 0; i -= 2 {
			if isCredential(fitted[i-1]) && !strings.HasPrefix(fitted[i], digestMark) {
				fitted[i] = digestMark + digest([]byte(fitted[i-1]+separator+fitted[i]))
			}
		}
		key = strings.Join(fitted, separator)
	}
	switch {
	case key != "" && len(key) <= maxTextBytes:
		return key
	case len(parts) == 1:
		return digest([]byte(key))
	default:
		return digestMark + digest([]byte(key))
	}
}

func fit(part string) string {
	// A credential's key, as a part of another, has the digest that it would have in clear.
	if pair := hiddenPair.FindStringSubmatch(part); pair != nil && isCredential(pair[1]) {
		return pair[2]
	}
	if length := utf8.RuneCountInString(part); length == 0 || length > maxTextBytes ||
		!utf8.ValidString(part) || strings.ContainsAny(part, separator+digestMark) {
		return digest(withSurrogates(part))
	}
	return part
}

// isCredential first wants ASCII, since some other letters have an ASCII lower case.
func isCredential(name string) bool {
	return len(name) <= 64 && name != "generic_key" &&
		headerValue.MatchString(name) && credentialName.MatchString(strings.ToLower(name))
}

func digest(data []byte) string { return fmt.Sprintf("%s%x", digestMark, sha256.Sum256(data)) }

// withSurrogates spells each stray byte as Python does: as the code point U+DC00 plus that byte.
func withSurrogates(text string) (data []byte) {
	for text != "" {
		point, size := utf8.DecodeRuneInString(text)
		if point == utf8.RuneError && size == 1 {
			data = append(data, 0xed, 0xb0|text[0]>>6, 0x80|text[0]&0x3f)
		} else {
			data = append(data, text[:size]...)
		}
		text = text[size:]
	}
	return data
}
