// A management server for the tests, put together as Envoy Gateway's is.
//
// Each line of its input is a snapshot, as a DiscoveryResponse in JSON. It prints its address, and
// then a line of JSON for each request that it gets.
package main

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"sync"

	discovery "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/cache/types"
	"github.com/envoyproxy/go-control-plane/pkg/cache/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"github.com/envoyproxy/go-control-plane/pkg/server/v3"
	_ "github.com/envoyproxy/go-control-plane/ratelimit/config/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protojson"
)

var (
	port   = flag.Int("port", 0, "on 127.0.0.1")
	node   = flag.String("node", "envoy-ratelimit", "the node that gets the snapshots")
	pair   = flag.String("pair", "", "a PEM file with the certificate and its key, which turns TLS on")
	caFile = flag.String("ca", "", "the authority of the clients")
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func mutualTLS() grpc.ServerOption {
	clients := x509.NewCertPool()
	clients.AppendCertsFromPEM(must(os.ReadFile(*caFile)))
	return grpc.Creds(credentials.NewTLS(&tls.Config{
		Certificates: []tls.Certificate{must(tls.LoadX509KeyPair(*pair, *pair))},
		ClientAuth:   tls.RequireAndVerifyClientCert,
		ClientCAs:    clients,
		MinVersion:   tls.VersionTLS13,
	}))
}

func printRequests() server.Callbacks {
	var headers sync.Map
	return server.CallbackFuncs{
		StreamOpenFunc: func(ctx context.Context, stream int64, _ string) error {
			sent, _ := metadata.FromIncomingContext(ctx)
			headers.Store(stream, sent)
			return nil
		},
		StreamRequestFunc: func(stream int64, request *discovery.DiscoveryRequest) error {
			sent, _ := headers.Load(stream)
			return json.NewEncoder(os.Stdout).Encode(map[string]any{
				"stream":   stream,
				"headers":  sent,
				"node":     request.GetNode().GetId(),
				"metadata": request.GetNode().GetMetadata().AsMap(),
				"version":  request.GetVersionInfo(),
				"nonce":    request.GetResponseNonce(),
				"error":    request.GetErrorDetail().GetMessage(),
			})
		},
	}
}

func main() {
	flag.Parse()
	var options []grpc.ServerOption
	if *pair != "" {
		options = append(options, mutualTLS())
	}
	ctx := context.Background()
	snapshots := cache.NewSnapshotCache(false, cache.IDHash{}, nil)
	service := grpc.NewServer(options...)
	discovery.RegisterAggregatedDiscoveryServiceServer(service, server.NewServer(ctx, snapshots, printRequests()))
	listener := must(net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", *port)))
	fmt.Println(listener.Addr())
	go func() { check(service.Serve(listener)) }()

	lines := bufio.NewScanner(os.Stdin)
	lines.Buffer(nil, 1<<26)
	for lines.Scan() {
		var given discovery.DiscoveryResponse
		check(protojson.Unmarshal(lines.Bytes(), &given))
		var configs []types.Resource
		for _, packed := range given.Resources {
			configs = append(configs, must(packed.UnmarshalNew()))
		}
		byType := map[resource.Type][]types.Resource{resource.RateLimitConfigType: configs}
		check(snapshots.SetSnapshot(ctx, *node, must(cache.NewSnapshot(given.VersionInfo, byType))))
	}
}
