from tailrace_executor.engine import EngineInfo, StepOutput


class CountingEngine:
    def __init__(self, config, context):  # A tailrace.v1 WorkerConfig, and an EngineContext.
        self.info = EngineInfo(vocab_size=1000, max_seq_len=256, max_num_tokens=256)
        self.sequences = {}

    def add(self, request):  # A SequenceRequest, one for each output.
        self.sequences[request.id] = request, 0

    def abort(self, sequence_id):
        del self.sequences[sequence_id]

    def step(self):
        output = StepOutput()
        for number, (request, count) in list(self.sequences.items()):
            if count == 0:
                output.started.append(number)
                output.prefilled[number] = 0  # Prompt tokens that came from a cache.
            token = (request.prompt[-1] + count + 1) % self.info.vocab_size
            output.ids.append(number)
            output.tokens.append(token)
            self.sequences[number] = request, count + 1
            if token in request.end_token_ids or count + 1 == request.max_tokens:
                output.finished[number] = token if token in request.end_token_ids else None
                del self.sequences[number]
        return output
