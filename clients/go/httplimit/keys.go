package httplimit

import (
	"fmt"
	"net/http"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	ratelimit "ratelimit-grpc/clients/go"
)

const noAddress = "unix"

var (
	wrappedHost = regexp.MustCompile(`^(?:\[([^]]+)\](?::\d+)?|([\d.]+):\d+)$`)
	headerName  = regexp.MustCompile("^[\\w!#$%&'*+.^`|~-]+$")
)

// KeyFunc says whose budget a request is charged to. It may return any text.
type KeyFunc func(*http.Request) string

// ByAddress gives the peer's address, or its /64 for IPv6. Peers that have none
// share the key "unix".
func ByAddress(request *http.Request) string { return keyOf(addressIn(request.RemoteAddr)) }

// ByForwarded gives the first hop of X-Forwarded-For, from the right, that is in
// none of the trusted CIDRs. "unix" trusts a peer that has no address. From any
// other peer the header is ignored.
func ByForwarded(trusted ...string) (KeyFunc, error) {
	if len(trusted) == 0 {
		return nil, fmt.Errorf("%w: ByForwarded needs the CIDR of a trusted proxy", ratelimit.ErrInvalidRequest)
	}
	var networks []netip.Prefix
	for _, cidr := range trusted {
		if network, ok := networkOf(cidr); ok {
			networks = append(networks, network)
		} else if cidr != noAddress {
			return nil, fmt.Errorf(`%w: a trusted proxy must be a CIDR or "unix", not %q`, ratelimit.ErrInvalidRequest, cidr)
		}
	}
	trustsUnix := len(networks) < len(trusted)
	isTrusted := func(address netip.Addr) bool {
		return !address.IsValid() && trustsUnix ||
			slices.ContainsFunc(networks, func(network netip.Prefix) bool { return network.Contains(address) })
	}
	return func(request *http.Request) string {
		client := addressIn(request.RemoteAddr)
		hops := strings.Split(strings.Join(request.Header.Values("X-Forwarded-For"), ","), ",")
		for _, hop := range slices.Backward(hops) {
			// Nothing to the left of a garbled hop can be trusted, so charge the proxy that wrote it.
			address := addressIn(hop)
			if !isTrusted(client) || !address.IsValid() {
				break
			}
			client = address
		}
		return keyOf(client)
	}, nil
}

// ByHeader gives a key from that header, which equals no address. Where it is
// absent or empty, the fallback gives the key, and a nil fallback is [ByAddress].
// It panics if the name is not that of a header.
func ByHeader(name string, fallback KeyFunc) KeyFunc {
	if !headerName.MatchString(name) {
		panic(fmt.Sprintf("ratelimit: ByHeader needs the name of a header, not %q", name))
	}
	if fallback == nil {
		fallback = ByAddress
	}
	name = strings.ToLower(name)
	return func(request *http.Request) string {
		lines := slices.Compact(slices.Clone(request.Header.Values(name)))
		if name == "host" { // net/http takes it out of the headers.
			lines = []string{request.Host}
		}
		switch {
		case len(lines) > 1:
			// The app may accept any one of the lines, so nothing that the client can vary may pick the key.
			return ratelimit.BuildKey(name, "")
		case len(lines) == 0 || lines[0] == "":
			return fallback(request)
		}
		return ratelimit.BuildKey(name, latin1(lines[0]))
	}
}

// latin1 reads a header's bytes as the web servers of the other languages do.
func latin1(value string) string {
	points := make([]rune, len(value))
	for i := range points {
		points[i] = rune(value[i])
	}
	return string(points)
}

// addressIn gives the zero Addr for text that holds none.
func addressIn(endpoint string) netip.Addr {
	address, _ := netip.ParseAddr(wrappedHost.ReplaceAllString(strings.TrimSpace(endpoint), "$1$2"))
	return address.Unmap().WithZone("")
}

func networkOf(cidr string) (netip.Prefix, bool) {
	if address, err := netip.ParseAddr(cidr); err == nil {
		cidr = fmt.Sprintf("%s/%d", cidr, address.BitLen())
	}
	network, err := netip.ParsePrefix(cidr)
	if network.Addr().Is4In6() {
		network = netip.PrefixFrom(network.Addr().Unmap(), network.Bits()-96)
	}
	return network, err == nil && network == network.Masked()
}

func keyOf(address netip.Addr) string {
	switch {
	case address.Is6():
		// One subscriber holds a whole /64, and can pick a new address in it for each request.
		return netip.PrefixFrom(address, 64).Masked().String()
	case address.Is4():
		return address.String()
	}
	return noAddress
}
