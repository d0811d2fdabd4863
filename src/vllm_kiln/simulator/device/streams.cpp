// Capturing CUDA graphs. A launch is judged when it is captured, so replaying a graph has nothing to add.
#include "device.h"

namespace {

// All streams capture together, which is how torch uses them.
cudaGraph_t capturing;
unsigned long long captures;

cudaStreamCaptureStatus status() { return capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone; }

}  // namespace

ENTRY cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
  return capturing = reinterpret_cast<cudaGraph_t>(++captures), cudaSuccess;
}

ENTRY cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  return *graph = capturing, capturing = nullptr, cudaSuccess;
}

ENTRY cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* found) { return *found = status(), cudaSuccess; }

ENTRY cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* found, unsigned long long* id,
                                           cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                           size_t* dependencies) {
  *found = status();
  if (id) *id = captures;
  if (graph) *graph = capturing;
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

// torch warns of a graph with no nodes.
ENTRY cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t* nodes, size_t* count) { return *count = !nodes, cudaSuccess; }

// Autotuners repeat a kernel until their time is used up, so a long one ends them soon.
ENTRY cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { return *milliseconds = 100, cudaSuccess; }
