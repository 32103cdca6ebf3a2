//go:build worker

// These tests need a real worker with no model. tests/clients/test_go.py starts one, and runs them.

package tailrace

import (
	"context"
	"fmt"
	"io"
	"os"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	pb "example.com/tailrace/tailracev1"
)

func readAll[T any](t *testing.T, stream grpc.ServerStreamingClient[T]) (messages []*T) {
	t.Helper()
	for {
		message, err := stream.Recv()
		if err == io.EOF {
			return messages
		} else if err != nil {
			t.Fatal(err)
		}
		messages = append(messages, message)
	}
}

func TestAWorkersLife(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	address, root := os.Getenv("WORKER_ADDRESS"), must(LoadKey(""))
	dial := func(scope Scope) *grpc.ClientConn {
		conn := must(Dial(address, must(root.Narrow(scope))))
		t.Cleanup(func() { conn.Close() })
		return conn
	}
	admin, generator := pb.NewControlClient(dial(Admin)), dial(Generate)

	config := &pb.WorkerConfig{}
	if err := protojson.Unmarshal([]byte(os.Getenv("WORKER_CONFIG")), config); err != nil {
		t.Fatal(err)
	}
	load := readAll(t, must(admin.InitWorker(ctx, &pb.InitWorkerRequest{Config: config})))
	equal(t, load[len(load)-1].GetReady().GetState(), pb.WorkerState_WORKER_STATE_READY)

	var tokens []int32
	for _, message := range readAll(t, must(pb.NewInferenceClient(generator).Generate(ctx, &pb.GenerateRequest{
		Input:          &pb.GenerateRequest_PromptTokenIds{PromptTokenIds: &pb.TokenIds{Ids: []int32{7, 8}}},
		SamplingParams: &pb.SamplingParams{MaxTokens: proto.Int32(5)},
	}))) {
		tokens = append(tokens, message.GetDelta().GetTokenIds()...)
	}
	equal(t, fmt.Sprint(tokens), "[7 8 7 8 7]")

	for range 2 { // Both calls are signed in the same second, so the second passes only with a new nonce.
		must(admin.ResetPrefixCache(ctx, &pb.ResetPrefixCacheRequest{}))
	}

	_, err := pb.NewControlClient(generator).Shutdown(ctx, &pb.ShutdownRequest{})
	equal(t, status.Code(err), codes.PermissionDenied)
	failsWith(t, err, "admin scope")

	plaintext := grpc.WithTransportCredentials(insecure.NewCredentials())
	tokensOnly := must(grpc.NewClient(address, plaintext, grpc.WithPerRPCCredentials(root.Credentials())))
	defer tokensOnly.Close()
	_, err = pb.NewControlClient(tokensOnly).Shutdown(ctx, &pb.ShutdownRequest{})
	failsWith(t, err, "not a token")

	must(admin.Shutdown(ctx, &pb.ShutdownRequest{Drain: true, DrainTimeout: proto.Float64(5)}))
}
