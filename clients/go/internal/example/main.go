// The example asks the server of `make run`.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	ratelimit "ratelimit-grpc/clients/go"
)

func main() {
	address := cmp.Or(os.Getenv("RATELIMIT_SERVER"), "127.0.0.1:50051")
	client, err := ratelimit.NewClient(address, ratelimit.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()

	alice := ratelimit.Keyed("demo", "alice") // 3 a minute
	result, err := client.Take(ctx, alice.N(3))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("allowed: %t, %d of %d left\n", result.Allowed, result.Remaining, result.Limit)

	group, err := client.TakeAll(ctx, []ratelimit.Charge{ratelimit.Shared("api").N(10), alice})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("allowed: %t, denied by %v\n", group.Allowed, group.DeniedBy)

	// Reserve an estimate and a slot, and settle the real cost afterwards.
	tokens := ratelimit.Keyed("tpm", "acct")
	charges := []ratelimit.Charge{tokens.N(1500), ratelimit.Keyed("inflight", "acct")}
	held, err := client.Reserve(ctx, charges, ratelimit.WaitForRoom())
	if err != nil {
		log.Fatal(err)
	}
	defer held.Close()
	settled, err := held.Settle(ctx, tokens.N(1240))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("settled:", settled)

	// The next unit is 20 s away, so this fails at once.
	if _, err := client.Wait(ctx, alice); errors.Is(err, ratelimit.ErrWaitTimeout) {
		fmt.Println("no room before the deadline")
	} else if err != nil {
		log.Fatal(err)
	}
}
