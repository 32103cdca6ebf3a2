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

// follow feeds metrics until ctx ends. It gives up only when a worker refuses it before any has served
// it, which is a mistake in the set-up. Later the counters are worth keeping, so it outwaits anything.
func follow(ctx context.Context, client pb.TelemetryClient, address string, interval time.Duration,
	metrics *collector) error {
	served, lastComplaint := false, ""
	for {
		connected := false
		err := watch(ctx, client, interval, func(page *pb.WatchStatsResponse) {
			if !connected {
				log.Printf("following instance %s at %s", page.GetCursor().GetInstanceId(), address)
				connected, served, lastComplaint = true, true, ""
			}
			metrics.update(page)
		})
		metrics.disconnect()
		if ctx.Err() != nil {
			return nil
		}
		refused, complaint := explain(err, address)
		if refused && !served {
			return complaint
		}
		if complaint.Error() != lastComplaint {
			lastComplaint = complaint.Error()
			log.Printf("%s; trying again", lastComplaint)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(retryDelay):
		}
	}
}

// watch reads one stream to its end. It passes no cursor: totals cover every gap, and without one the
// first page has the newest record even if the worker has been idle since the last stream.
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

// explain words why a stream ended, and says whether waiting is unlikely to help.
func explain(err error, address string) (refused bool, complaint error) {
	cause := status.Convert(err)
	switch cause.Code() {
	case codes.Unauthenticated, codes.PermissionDenied:
		return true, fmt.Errorf("the worker at %s refuses the key: %s; %s", address, cause.Message(), keyAdvice)
	case codes.FailedPrecondition, codes.InvalidArgument, codes.Unimplemented:
		return true, fmt.Errorf("%s serves no stats: %s", address, cause.Message())
	}
	return false, fmt.Errorf("no stats from %s: %s", address, cause.Message())
}
