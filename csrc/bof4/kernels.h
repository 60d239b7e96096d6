// The tasks of bof4.cpp. Included once for each instruction set, with TARGET, kLanes and kPairs defined.
#include "../shared/words.h"

#include "lookup.h"

#include "multiply.h"

#include "dequantize.h"

#include "quantize.h"
