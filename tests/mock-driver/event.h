// Events. An event captures the work that was in its stream when it was last recorded.
#pragma once

#include "handles.h"

namespace mock_driver {

Handle create_event(bool timing_enabled);
void destroy_event(Handle event);
void record_event(Handle event, Handle stream);
void make_stream_wait(Handle stream, Handle event);
void query_event(Handle event);
void synchronize_event(Handle event);
float get_elapsed_ms(Handle start, Handle end);

// HIP associates an event with the stream that last recorded it, even if the record precedes a
// capture on that stream. While that stream is capturing, these functions reject a wait for the
// event. A rejected host wait also invalidates the capture.
void check_hip_host_wait(Handle event);
void check_hip_stream_wait(Handle event);

}  // namespace mock_driver
