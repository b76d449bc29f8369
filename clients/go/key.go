package ratelimit

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"unicode/utf8"
)

const separator, digestMark = "\x1f", "\x1e"

// BuildKey makes a valid key from any parts, however empty, long or odd.
// Different parts give different keys, and the same ones as in every other client.
func BuildKey(parts ...string) string {
	fitted := make([]string, len(parts))
	for i, part := range parts {
		fitted[i] = part
		if length := utf8.RuneCountInString(part); length == 0 || length > maxTextBytes ||
			!utf8.ValidString(part) || strings.ContainsAny(part, separator+digestMark) {
			fitted[i] = digest(withSurrogates(part))
		}
	}
	switch key := strings.Join(fitted, separator); {
	case key != "" && len(key) <= maxTextBytes:
		return key
	case len(parts) == 1:
		return digest([]byte(key))
	default:
		return digestMark + digest([]byte(key))
	}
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
