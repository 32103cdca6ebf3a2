// Command tailrace-exporter exports one Tailrace worker's stats to Prometheus.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/grpc"

	"example.com/tailrace"
	pb "example.com/tailrace/tailracev1"
)

var (
	worker   = flag.String("worker", "127.0.0.1:50051", "the worker's `HOST:PORT`")
	listen   = flag.String("listen", "127.0.0.1:9464", "serve /metrics on this `HOST:PORT`")
	keyFile  = flag.String("key-file", "", "a `FILE` with a key for the stats scope (default $TAILRACE_KEY_FILE, or else your own key)")
	useTLS   = flag.Bool("tls", false, "reach the worker by TLS, trusting the system's authorities")
	tlsCA    = flag.String("tls-ca", "", "reach the worker by TLS, trusting the PEM certificates in this `FILE`")
	interval = flag.Duration("interval", time.Second, "the least time between updates from the worker, from 10ms to 1h")
)

func main() {
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "tailrace-exporter:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	if flag.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q; name the worker with --worker", flag.Arg(0))
	}
	if *interval < 10*time.Millisecond || *interval > time.Hour {
		return fmt.Errorf("--interval must be from 10ms to 1h, not %v", *interval)
	}
	conn, err := dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	listener, err := net.Listen("tcp", *listen)
	if err != nil {
		return fmt.Errorf("cannot serve metrics: %w", err)
	}

	metrics := &collector{}
	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics)
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorLog: log.Default()}))
	server := &http.Server{Handler: routes, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 5 * time.Minute}
	defer server.Close()
	fmt.Printf("Serving the metrics of %s on http://%s/metrics\n", *worker, listener.Addr())

	ended := make(chan error, 2)
	go func() { ended <- server.Serve(listener) }()
	go func() { ended <- follow(ctx, pb.NewTelemetryClient(conn), *worker, *interval, metrics) }()
	return <-ended
}

// dial connects to the worker. It narrows the key to the stats scope first, so that the exporter's tokens
// grant nothing more even if it was given a root key.
func dial() (*grpc.ClientConn, error) {
	key, err := tailrace.LoadKey(*keyFile)
	if errors.Is(err, os.ErrNotExist) {
		return nil, fmt.Errorf("%w; %s", err, keyAdvice)
	} else if err != nil {
		return nil, err
	}
	if key, err = key.Narrow(tailrace.Stats); err != nil {
		return nil, fmt.Errorf("%w; %s", err, keyAdvice)
	}
	if !*useTLS && *tlsCA == "" {
		return tailrace.Dial(*worker, key)
	}
	withTLS, err := tailrace.WithTLS(*tlsCA)
	if err != nil {
		return nil, err
	}
	return tailrace.Dial(*worker, key, withTLS)
}
