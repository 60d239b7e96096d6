// The tasks of bof4.cpp. Included once for each instruction set, with TARGET, kLanes and kPairs defined.
#include "words.h"

#include "bof4_lookup.h"

#include "bof4_multiply.h"

#include "bof4_dequantize.h"

#include "bof4_quantize.h"
