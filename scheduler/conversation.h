// Not built.
#pragma once
