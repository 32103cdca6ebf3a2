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

// adminMethods take a signed call and nothing else.
var adminMethods = map[string]bool{
	pb.Control_InitWorker_FullMethodName:       true,
	pb.Control_ResetPrefixCache_FullMethodName: true,
	pb.Control_Shutdown_FullMethodName:         true,
}

func signUnary(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn,
	invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	if adminMethods[method] {
		var err error
		if ctx, options, err = prepareCall(ctx, conn, method, request, options); err != nil {
			return err
		}
	}
	return invoke(ctx, method, request, reply, conn, options...)
}

func signStream(ctx context.Context, description *grpc.StreamDesc, conn *grpc.ClientConn, method string,
	open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	if !adminMethods[method] {
		return open(ctx, description, conn, method, options...)
	}
	return &signedStream{open: func(request any) (grpc.ClientStream, error) {
		ctx, options, err := prepareCall(ctx, conn, method, request, options)
		if err != nil {
			return nil, err
		}
		return open(ctx, description, conn, method, options...)
	}}, nil
}

// prepareCall fixes the request's bytes, and marks the context for keyCredentials. It asks for the
// instance id every time: admin calls are rare, and a remembered id would go stale at a restart.
func prepareCall(ctx context.Context, conn *grpc.ClientConn, method string, request any,
	options []grpc.CallOption) (context.Context, []grpc.CallOption, error) {
	message, ok := request.(proto.Message)
	if !ok {
		return nil, nil, status.Errorf(codes.Internal, "cannot sign a %T, which is no protobuf message", request)
	}
	body, err := proto.Marshal(message)
	if err != nil {
		return nil, nil, status.Errorf(codes.Internal, "cannot encode the request: %v", err)
	}
	// Of the caller's options only the wish to wait concerns this call too.
	var wait []grpc.CallOption
	for _, option := range options {
		if _, ok := option.(grpc.FailFastCallOption); ok {
			wait = append(wait, option)
		}
	}
	worker, err := pb.NewControlClient(conn).GetWorkerInfo(ctx, &pb.GetWorkerInfoRequest{}, wait...)
	if err != nil {
		return nil, nil, err
	}
	call := Call{InstanceID: worker.GetInfo().GetInstanceId(), Method: method, Body: body}
	options = append(slices.Clip(options), grpc.ForceCodec(fixedBody(body)))
	return context.WithValue(ctx, callToSign{}, call), options, nil
}

// fixedBody is a codec that sends the bytes that were signed. Protobuf does not promise that encoding
// a message twice gives the same ones.
type fixedBody []byte

func (body fixedBody) Marshal(any) ([]byte, error) { return body, nil }
func (fixedBody) Name() string                     { return "proto" }
func (fixedBody) Unmarshal(data []byte, reply any) error {
	return proto.Unmarshal(data, reply.(proto.Message))
}

// signedStream is a server stream that opens only when its one request is sent, because the header
// covers the request and goes ahead of it. Generated clients send before they return the stream.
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
