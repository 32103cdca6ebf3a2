package tailrace

import (
	"context"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "example.com/tailrace/tailracev1"
)

// adminMethods are the methods that Dial's connection signs, because a token cannot call them.
var adminMethods = map[string]bool{
	pb.Control_InitWorker_FullMethodName:       true,
	pb.Control_ResetPrefixCache_FullMethodName: true,
	pb.Control_Shutdown_FullMethodName:         true,
	pb.Control_UpdateWeights_FullMethodName:    true,
	pb.Control_StageWeights_FullMethodName:     true,
	pb.Control_PauseGeneration_FullMethodName:  true,
	pb.Control_ResumeGeneration_FullMethodName: true,
	pb.Control_Sleep_FullMethodName:            true,
	pb.Control_WakeUp_FullMethodName:           true,
}

// signUnary is the interceptor that sends unary admin methods as signed calls.
func signUnary(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn,
	invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	if adminMethods[method] {
		var err error
		if ctx, options, err = prepareSignedCall(ctx, conn, method, request, options); err != nil {
			return err
		}
	}
	return invoke(ctx, method, request, reply, conn, options...)
}

// signStream is the interceptor that sends streaming admin methods as signed calls.
func signStream(ctx context.Context, description *grpc.StreamDesc, conn *grpc.ClientConn, method string,
	open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	if !adminMethods[method] {
		return open(ctx, description, conn, method, options...)
	}
	return &signedStream{open: func(request any) (grpc.ClientStream, error) {
		ctx, options, err := prepareSignedCall(ctx, conn, method, request, options)
		if err != nil {
			return nil, err
		}
		return open(ctx, description, conn, method, options...)
	}}, nil
}

// prepareSignedCall encodes the request. It returns a context that makes keyCredentials sign those bytes,
// and call options that make gRPC send the same bytes.
//
// It asks the worker for its instance id every time: admin calls are rare, and a remembered id would go
// stale when the worker restarts.
func prepareSignedCall(ctx context.Context, conn *grpc.ClientConn, method string, request any,
	options []grpc.CallOption) (context.Context, []grpc.CallOption, error) {
	message, ok := request.(proto.Message)
	if !ok {
		return nil, nil, status.Errorf(codes.Internal, "cannot sign a %T, which is no protobuf message", request)
	}
	body, err := proto.Marshal(message)
	if err != nil {
		return nil, nil, status.Errorf(codes.Internal, "cannot encode the request: %v", err)
	}
	// Of the caller's options, only grpc.WaitForReady should also apply to GetWorkerInfo.
	var waitOptions []grpc.CallOption
	for _, option := range options {
		if _, ok := option.(grpc.FailFastCallOption); ok {
			waitOptions = append(waitOptions, option)
		}
	}
	worker, err := pb.NewControlClient(conn).GetWorkerInfo(ctx, &pb.GetWorkerInfoRequest{}, waitOptions...)
	if err != nil {
		return nil, nil, err
	}
	call := Call{InstanceID: worker.GetInfo().GetInstanceId(), Method: method, Body: body}
	options = append(slices.Clip(options), grpc.ForceCodec(signedBodyCodec(body)))
	return context.WithValue(ctx, callContextKey{}, call), options, nil
}

// signedBodyCodec sends the bytes that were signed, instead of encoding the request again. Protobuf does
// not promise that encoding a message twice gives the same bytes.
type signedBodyCodec []byte

func (body signedBodyCodec) Marshal(any) ([]byte, error) { return body, nil }
func (signedBodyCodec) Name() string                     { return "proto" }
func (signedBodyCodec) Unmarshal(data []byte, reply any) error {
	return proto.Unmarshal(data, reply.(proto.Message))
}

// signedStream is a server-streaming call that opens only when its one request is sent, because the
// authorization header signs the request and has to be sent ahead of it. Until then ClientStream is nil,
// which is safe because generated clients send the request before they return the stream.
type signedStream struct {
	grpc.ClientStream
	open func(request any) (grpc.ClientStream, error)
}

func (s *signedStream) SendMsg(request any) error {
	if s.ClientStream == nil {
		stream, err := s.open(request)
		if err != nil {
			return err
		}
		s.ClientStream = stream
	}
	return s.ClientStream.SendMsg(request)
}
