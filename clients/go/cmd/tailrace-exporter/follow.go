package main

import (
	"context"
	"fmt"
	"log"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "example.com/tailrace/tailracev1"
)

const (
	retryDelay = 250 * time.Millisecond
	keyAdvice  = "run `tailrace key derive --scopes stats FILE` with the worker's key, and pass --key-file FILE"
)

// follow feeds the worker's stats to metrics until ctx ends, and reconnects whenever the stream breaks.
//
// It returns an error only if a worker refuses the call before any stats have arrived, which means a
// mistake in the set-up. After that it retries on every error, because exiting would lose the counts.
func follow(ctx context.Context, client pb.TelemetryClient, address string, interval time.Duration,
	metrics *collector) error {
	everConnected, lastLogged := false, ""
	for {
		connected := false
		err := watch(ctx, client, interval, func(page *pb.WatchStatsResponse) {
			if !connected {
				log.Printf("following instance %s at %s", page.GetCursor().GetInstanceId(), address)
				connected, everConnected, lastLogged = true, true, ""
			}
			metrics.update(page)
		})
		metrics.disconnect()
		if ctx.Err() != nil {
			return nil
		}
		refused, problem := describeFailure(err, address)
		if refused && !everConnected {
			return problem
		}
		if problem.Error() != lastLogged {
			lastLogged = problem.Error()
			log.Printf("%s; trying again", lastLogged)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(retryDelay):
		}
	}
}

// watch reads one WatchStats stream until it fails. It passes no cursor, because the totals make up for any
// missed records. Without a cursor, the first page also has the newest record even if the worker has been
// idle since the previous stream.
func watch(ctx context.Context, client pb.TelemetryClient, interval time.Duration,
	onPage func(*pb.WatchStatsResponse)) error {
	request := &pb.WatchStatsRequest{Latest: true, IntervalSeconds: proto.Float64(interval.Seconds())}
	stream, err := client.WatchStats(ctx, request)
	if err != nil {
		return err
	}
	for {
		page, err := stream.Recv()
		if err != nil {
			return err
		}
		onPage(page)
	}
}

// describeFailure turns the error that ended a stream into one for the user. refused is true if the worker
// rejected the key or the request, so that retrying is unlikely to help.
func describeFailure(err error, address string) (refused bool, problem error) {
	cause := status.Convert(err)
	switch cause.Code() {
	case codes.Unauthenticated, codes.PermissionDenied:
		return true, fmt.Errorf("the worker at %s refuses the key: %s; %s", address, cause.Message(), keyAdvice)
	case codes.FailedPrecondition, codes.InvalidArgument, codes.Unimplemented:
		return true, fmt.Errorf("%s serves no stats: %s", address, cause.Message())
	}
	return false, fmt.Errorf("no stats from %s: %s", address, cause.Message())
}
